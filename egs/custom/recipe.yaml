lm_text: data/local/lm_text.txt
has_lexicon: false
