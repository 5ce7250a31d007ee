"""Texts on which tokenizers tend to differ."""

PROSE = "Ada Lovelace met Charles Babbage in London, and didn't join the Royal Society in 1833. "
TEXTS = [
    "",
    " \t\n",
    "The quick brown fox.",
    "  Café naïve Ångström İstanbul ﬁn e\u0301  STRASSE ß ",
    "東京は日本の首都です。北京是中国的首都。서울",
    "I love it 😀👩‍👩‍👧 \u200b\x00 but not 🙃",
    "A [MASK] or <mask> and [SEP] </s> <pad> <|endoftext|> word",
    PROSE,
    PROSE * 120,
    "北京是中国的首都" * 700,
]
PAIRS = [(TEXTS[a], TEXTS[b]) for a, b in [(2, 3), (0, 0), (2, 0), (4, 8), (8, 5), (8, 9), (9, 8)]]
