"""From a user's files, or a Hugging Face data set, to documents."""
