"""The default method: the consensus of several clusterings of a neighbour graph.

Users select it as `kfcm` with the graph kernel, but it runs no c-means iteration. The *graph kernel* of two
points is the mean height at which the clusterings join them. Memberships are the clusterings' votes, which
`m` only sharpens or softens. The engine gives the method a sample, of 100,000 rows by default, labels every
row, and fits again if the worst explained rows show rare clusters (`engine/rounds.py`).

Start at `fit_model` in `method.py`; docs/graph-kernel.md tells the same story in prose. A fit uses the other
modules in this order:

    neighbour_graph   prepares the points, and links each one to its nearest neighbours
    members           clusters that graph several times; each clustering is a member of the ensemble
    branches          joins the members' trees into one, and weighs the evidence for each branch
    selection         chooses the clusters among the branches, and has the members vote on each point
    known_labels      applies known labels, if there are any
    unlabelled        finds the branches that belong to no known class
    model_building    turns the clustered points into a model

`model` and `landmarks` label new rows with that model. `core` connects the method to the engine and updates a
model, `linkage` builds trees by merging groups, and `released` loads the models of earlier releases.
"""
