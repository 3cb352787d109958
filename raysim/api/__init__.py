"""The public functions. PyTorch and Ray are imported only once a config has passed its checks."""
