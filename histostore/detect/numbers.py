"""The thresholds that changes are judged by. docs/changes.rst explains them to operators."""

# A week of checks on 200 classes is a million chances of a false alarm. In standard deviations.
PROBLEM_SCORE = 5.0
# Each class is one chance of a false alarm at a deploy. They share this much chance between them.
DEPLOY_CHANCE = 0.025
# Spreads are estimated from few steps, so even one class must pass this score.
LEAST_DEPLOY_SCORE = 3.1
# Nobody wants to be woken for less than twice the time, or three times the odds or the traffic.
SLOW_FACTOR = 2.0
LARGE_FACTOR = 3.0
# A gate is stricter than a pager, but smaller changes than this come with any restart.
DEPLOY_FACTOR = 1.25
# Three times almost nothing is still almost nothing, so a share must also rise by this much.
PROBLEM_SHARE_GAP = 0.04
DEPLOY_SHARE_GAP = 0.005
# A slowdown hurts once a person could feel it, or once it keeps this many more slots busy.
HARMFUL_SECONDS = 0.1
HARMFUL_SLOTS = 0.5
# A run is in the tail from this many times its neighbours' time, which ordinary spread seldom is.
TAIL_FACTOR = 10
# Anything briefer is a blip or warm-up. Marks that lie nearer than this cannot be told apart.
SHORTEST_SECONDS = 300
# A roll-out takes up to this long, and so do its cold caches.
ROLL_OUT_SECONDS = 600
# A deploy is judged on this much time on each side. Longer spans take in other causes.
SPAN_SECONDS = 1800
# A baseline grows until chance moves it by this little, which is also the least ordinary movement.
PRECISION = 0.03
# Until two hours have shown how much run time ordinarily moves, it is taken to move by this much.
UNKNOWN_MOVEMENT = 0.15
# Ordinary movement is read off this quantile, so that a few incidents do not widen it.
ORDINARY_QUANTILE = 0.9
# A step this many standard deviations from the median is an outlier, such as one slow minute.
OUTLIER_SCORE = 2.5
# Onsets within this log-likelihood of the best are plausible too, and an end needs this much.
LIKELIHOOD_MARGIN = 3.0
# A change has ended only once the class is within this factor of what it was, however large it was.
RECOVERED_FACTOR = 1.5
# Twice can be coincidence. What has happened this often is a habit.
HABIT_COUNT = 3
# Fewer runs than this say little about a share or a typical time.
FEWEST_RUNS = 20
# It takes this many classes to tell a cause that they share from causes of their own.
FEWEST_CLASSES = 5
# A problem is worded by this much of the latest time, and a shorter silence is none.
LATELY_SECONDS = 600
# A worker or a tenant explains a class's trouble if it has this share of it.
EXPLAINED_SHARE = 0.7
