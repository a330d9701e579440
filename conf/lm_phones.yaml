# For --phones. The protocol of Hinton et al. (2012) has a bigram.
order: 2
