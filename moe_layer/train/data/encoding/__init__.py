"""From documents to tokens, through the tokenizer and its chat template."""
