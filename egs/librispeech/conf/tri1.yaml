boost_silence: 1.25
