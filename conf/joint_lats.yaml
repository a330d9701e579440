# Lattices under the decoding graph. A weak acoustic scale yields more competing hypotheses.
acwt: 0.06
beam: 11
lattice_beam: 6
max_active: 1500
