lm_text: data/local/lm_text.txt
