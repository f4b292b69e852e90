"""What fine-tuning any network on images needs."""
