# Phone recognition needs lower LM weights than word recognition, and no insertion penalty.
min_lmwt: 1
max_lmwt: 15
word_ins_penalty: [-1, -0.5, 0, 0.5]
