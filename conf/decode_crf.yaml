# At an acoustic scale of 1, a wider search takes many times longer and finds no better words.
beam: 12
lattice_beam: 5
max_active: 4000
