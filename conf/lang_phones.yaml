# For --phones. Few phones are followed by a pause.
sil_prob: 0.05
