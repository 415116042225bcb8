"""flame: pretraining in native PyTorch, from one TOML file to a Hugging Face model."""
