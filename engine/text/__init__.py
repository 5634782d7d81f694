"""Between text and tokens: the tokenizer, chat templates, text streams and reply formats."""
