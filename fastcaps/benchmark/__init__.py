"""fastcaps beside plain PyTorch: the workloads, the baselines, the measurements and the report."""
