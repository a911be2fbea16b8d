"""Every tuned number that can change a verdict. Each has a test on either side.

Those that only bound time or memory, or rank guesses, stand beside the code that they bound.
"""

# The error that rounding explains in one layer, as a share of its peak.
FLOAT32_ERROR = 1e-5  # About 80 rounding steps; sums of thousands of terms stay below that.
FLOAT64_ERROR = 1e-12  # With room for library functions that are not exact to the last place.
FLOAT16_ERROR = 4e-3  # Four rounding steps. bfloat16 gets as many of its own.
CHANNEL_GAIN = 1e-6  # An ε of 1e-6 for 1e-5 moves a gain by 4.5e-6 at unit variance.
GAIN_SIGMAS = 8  # So that no channel among a model's thousands fails by chance.

# The least signal-to-noise ratio of a lossy layer. docs/lossy.md has the study.
FLOAT16_DB = 50  # Healthy layers keep 56, broken ones 35. bfloat16 gets 6 less for each of 3 bits.
INT16_DB = 45  # A fixed range spends some of its bits on outliers.
FLOAT8_DB = 15  # Two bits of mantissa, in both factors of a product, leave about 20.
INT8_DB = 14  # Healthy layers keep 18, broken ones 6.
INT4_DB = 11  # Likewise, with room for coarser blocks than the study's.
INT2_DB = 2  # Healthy layers keep about 6, so the gain must tell them from broken ones.

# How far rounding moves the gain of a lossy layer. Finer formats show that in their ratio.
INT8_GAIN = 0.05  # A clipped outlier or two cost this much.
FLOAT8_GAIN = 0.08  # A scale that is itself rounded to float8 is off by up to 6%.
INT4_GAIN = 0.12  # One step of 4 bits. Searching for the best 2-bit scale shrinks a gain as much.
EXPLAINED = 0.6  # The share of a layer's noise that a cause, such as a gain, must account for.

# Relief for a layer that loses much to any rounding of its inputs, in dB.
RANGE_RELIEF_DB = 6  # Below an ideal 8-bit range, as a calibrated one may be twice as wide.
ROUNDING_RELIEF_DB = 12  # Below what one step costs, as its weights and its result round too.
MOST_RELIEF_DB = 30  # Beyond this, the format does not suit the layer.
HOPELESS_DB = 4  # Nearly half is noise here, so relief ends, and an output is lost.

# One error against another.
CLEARLY_MORE = 3  # Two measurements of the same rounding differ by less.
JITTER_FACTOR = 10  # Correct rewrites reached 3.9 times the jitter, in 340 trials.
FAR_MORE = 100  # From here the smaller is nothing beside the larger.
CHAOS = 0.05  # Outputs tell nothing from this limit on; in a coarse format, from this jitter.

# Pairing. A pair is only a guess until its layer has been run.
PAIRED_DB = 34  # Within 2%, so that a tensor with a small fault still finds its partner.
CLOSE_DB = 20  # A longer lossy layer may drown a fault above this, but not one below.
LIKELY_COSINE = 0.5  # From here a lossy tensor is taken for a faulty copy of another.
REACH = 64  # Nodes by which a layer may grow; a block of attention in primitives has fewer.

# Inputs and constants.
FAINT = 1e-2  # Of noise in which an ε of 1e-5 counts, also one that is folded into a weight.
FAINTEST = 1e-3  # Likewise for 1e-6 and less.
LOUD = 30  # Of noise that passes the usual caps, such as a ReLU6's.
RAISED_EPSILON = 1e-6  # Converters raise a smaller ε, which float16 would lose, at most to this.
OWN_UNITS = 16  # Numbers this many times larger than all others are in other units, or a mask.
SMALL_COUNT = 8  # Every input has sizes and counts past this.
MANY_NUMBERS = 16  # From here a constant is a weight or a table, and a sample gives a gain.
WIDE_ROW = 4  # Shorter rows of a table can be equal by chance.
BOXES = 1024  # Of random ones for a NonMaxSuppression, so that enough survive and overlap.
OUT_OF_REACH = 2**20  # A larger bound on a size or a value stands for "none".
