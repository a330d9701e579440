# These features give more peaked likelihoods than MFCCs, and more correlated frames.
acwt: 0.03
beam: 11
lattice_beam: 5
max_active: 4000
first_beam: 8
