"""The largest values that keys and options take. Each lies far above what a real job needs."""

MAX_STEPS = 10**12  # of training, and between its events
MAX_BATCH = 2**18
MAX_SAMPLES = 10**12
MAX_RANKS = 65_536
MAX_WORKERS = 1024
MAX_SIDE = 8192  # pixels
MAX_CLIP_FRAMES = 1_000_001  # of a window of the data
MAX_FRAMES = 10_001  # of a sample that is made whole
MAX_STREAMED_FRAMES = 100_000_001  # seven weeks at 24 frames a second
MAX_FPS = 1000
MAX_CAMERAS = 64
MAX_MESSAGE_BYTES = 2**26  # of a request to a policy's server
MAX_NUM = 100_000  # samples of one prompt or class
MAX_SOLVER_STEPS = 10_000
MAX_CFG_SCALE = 1000  # of either sign
MAX_STRENGTH = 100  # of an adapter, and of either sign
MAX_SEED = 2**128
MAX_LAYERS = 1024
MAX_WIDTH = 2**18  # features
MAX_HEADS = 4096  # or experts
MAX_TOKENS = 10**12
MAX_SHIFT = 1000
MAX_FACTOR = 10**9  # a weight, a rate or a norm
MAX_GIB = 2**20 - 1
MAX_SECONDS = 10**9
