"""What only stored models, checkpoints and recipes still need."""
