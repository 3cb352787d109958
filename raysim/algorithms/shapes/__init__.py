"""Other shapes of federation"""
