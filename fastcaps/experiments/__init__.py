"""Training on MNIST and its kin, and the pictures of what the trained nets do."""
