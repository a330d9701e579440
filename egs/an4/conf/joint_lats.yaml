# The network makes almost no errors on these utterances, so only a low scale yields competitors.
acwt: 0.02
beam: 9
lattice_beam: 4
