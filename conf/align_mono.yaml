# Aligning with the monophones, for tri1.
boost_silence: 1.0
