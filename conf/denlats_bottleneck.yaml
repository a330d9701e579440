acwt: 0.03
beam: 9
lattice_beam: 5
max_active: 1000
