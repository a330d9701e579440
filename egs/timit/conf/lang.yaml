# Silence is one of the transcribed phones.
sil_prob: 0
