kind: lda_mllt
leaves: 2500
gaussians: 15000
