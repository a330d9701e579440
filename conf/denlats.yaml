# On its training utterances, a narrow beam finds the network's competing hypotheses.
# A much lower acwt deepens the lattices, but makes those of a weak network very large.
beam: 11
lattice_beam: 6
max_active: 1500
