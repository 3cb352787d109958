"""Both papers, rerun at a size for two cores: python -m reproduction --help"""
