# With few speakers, holding out whole speakers would remove too much training data.
by: utterance
cv_percent: 4
