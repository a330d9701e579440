lm_text: data/local/lm_text.txt
has_phone_transcripts: true
word_map: data/local/48_to_39.txt
