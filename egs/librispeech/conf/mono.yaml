shortest: 500
boost_silence: 1.25
