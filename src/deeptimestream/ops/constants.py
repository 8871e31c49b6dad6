"""Numbers on which every back end must agree."""

DICE_EPSILON = 1e-3  # added to the variance
ADAGRAD_EPSILON = 1e-10  # added to the sum of squares
MOST_DECAY = 0.5  # of an embedding row, in one step
# Of an exponent. Further out, products would be subnormal, which is many times slower.
EXP_LIMIT = 30.0
