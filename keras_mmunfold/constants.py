"""Constants that inference, the Keras models and the command's options share."""

SCALES = (2, 4, 8, 16)
SAMPLINGS = ("bicubic", "box", "bilinear", "lanczos", "nearest")
GUIDE_MODES = ("colour", "luminance", "unrelated", "black")
QUANTIZATIONS = ("none", "float16", "int8", "full-int8")
MAX_SERVED_PIXELS = 2**24  # The default pixel limit for an image in a SavedModel request.
BLOCK_SIZE = 4  # The stride of a multigrid model's finest level, in pixels.
PYRAMID_LEVELS = 8  # Levels of the pyramid that blends exposures.
GAIN_LEVELS = 5  # The number of finest levels that have a learned contrast gain.
PYRAMID_TAPS = (1 / 8, 3 / 8, 3 / 8, 1 / 8)
MAX_INVERSE_TEMPERATURE = 3.0  # Of the softmax over a bracket's frames. Eight frames attain it.
MIN_EXPOSURE_STEP = 0.002  # In mean luminance. It gives frames of equal exposure a weight.
