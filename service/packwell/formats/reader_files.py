"""Names the files of a tokenizer and of an image processor, as transformers saves them."""

PLAIN_VOCABULARY = ("vocab.txt", "vocab.json", "merges.txt")
"""These count only where there is no tokenizer.json."""
VOCABULARY = ("tokenizer.json", *PLAIN_VOCABULARY)
TOKENIZER = (*VOCABULARY, "tokenizer_config.json", "special_tokens_map.json", "added_tokens.json")
READER_FILES = (*TOKENIZER, "preprocessor_config.json")
"""A folder with any of these is meant to take texts or pictures."""
