"""The numbers that were chosen by measurement. docs/graph-kernel.md says what each mechanism is worth."""

# Points
WIDEST, AXES = 100, 48  # rows of more features are projected onto this many principal axes
NEIGHBOURS = 15
THIN_FEATURES, THIN_DIMENSION = 4, 3.5  # up to either, density divides the data better than a layout

# Remote groups
REMOTE_SHARE = 0.03  # of the weight; a heavier group holds its own in the graph
REMOTE_GAP = 2.5  # a remote group lies this many of its radii, and of the nearest spacings, from the rest
REMOTE_ROWS = 8  # fewer are outliers

# Sample sizes
COPY_GAP = 40.0  # copies lie this many times nearer to each other than to any other point
FIRST_POINTS = 10_000  # if these show clusters that no edge joins, the other points are not needed
# The share of the neighbours that may lie across such clusters, and across those of a thinned sample.
APART, APART_THINNED = 2e-4, 5e-3

# Members
MEMBERS, REFERENCE_MEMBERS = 8, 3
MEMBER_SHARE = 0.8  # of the points
MEMBER_POINTS = 12_000  # a member lays out at most this many nodes, or measures density on twice as many
EPOCHS = 100
MICRO_CLUSTERS = 600, 1400, 3000  # the next is tried while they are too few for the clusters that they show
MOST_TRACED = 1000  # more clusters than this are compact ones, from k-means
LAYOUT_LINKS, FAINT_LINKS = 0.4, 1e-3  # beside the graph's own edges
VOLUME_POWER = 1.2  # at 1 the merges are blind to size, and specks outlast real clusters
# Shares of a mean cluster's weight, below which a group joins a neighbour. The second holds where the data
# has more clusters than were asked for, so that those few go to the large groups.
SPECK, MINOR = 0.02, 0.2

# The number of clusters
MASS_POWER, SUPPORT_POWER, INSIDE_POWER, REST_POWER = 1.12, 4.0, 2.0, 1.6  # see `Member.scores`
LEAST_REST = 0.15
LONG_LIFE = 7.0  # lives are shortened to below this, or any groups of clusters would outscore the clusters
FINENESS, STRONG = 0.5, 0.7  # a power of k, and the score from which it counts in full
SMALL_SAMPLE, SMALL_CLUSTER = 1000, 2  # points; see `Ensemble.counting_scores`
USUAL_GAP, GAP_POWER = 3.0, 0.25  # k times the fall in log closeness between two merges; its say
CENTRING = 2.0  # how firmly the choice is held near the middle of the likely numbers
RIVALRY = 0.1  # a number that scores this much less, in logarithms, is e times less likely
FAINT = 0.25  # the least score of 60 clusters or more; fewer need less, in proportion
BEYOND_CHANCE = 1.5  # a score that data without clusters does not reach
LEAST_EXCESS = 1.5  # of the scores over the reference's; more for few points, where chance gives more
CLEAR_STABILITY = 0.85

# Memberships
MERGING_SAY = 0.5  # the share of a vote that follows its whole cluster into the members' other groups
SMOOTHING_STEPS = 2  # of a random walk on the graph, over which the votes are averaged
# The means' share in the memberships of a row that is a landmark, and of one between landmarks. The first is
# below a half, so that they never overrule a fitted point's unanimous votes.
MEANS_SAY, MEANS_SAY_BETWEEN = 0.35, 0.8
ALLOWED_MISTAKES = 1.3  # the means fit a cluster if they mistake at most this many times its share of doubt
HEAVY_TAILS = 1.4  # wide rows stray farther than a Gaussian's do, as if their variance were this much more
FADING = 8.0  # how fast memberships even out for a row that is farther from the data than 99% are
ALIKE_SPREAD = 4.0  # squared spacings within this factor of the median count as the median
FARTHEST_LIST = 1.4  # see `InvertedFile.farthest`
BORDER_POINTS, INNER_POINTS = 4, 24  # that one landmark stands for

# Known labels
SPREADING, SPREADING_STEPS = 0.98, 30  # the share of a label that passes on at each step
FAR_SPREADING = 0.2  # the say of the labels' spread among the leaves, beside that among the points
