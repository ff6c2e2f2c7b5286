"""Work out which GPUs can run an input's device code, and whether a repair makes that worse.

Start with `device_code`, which says what a GPU loads from each fatbin or HIP bundle of one library.
`coverage` sums that up over several libraries. The planner needs only those two modules.

Reports and --require also need a verdict on each whole package. `weights` measures the code, and
`specialties` decides which missing code does not matter. `package_verdict` then judges one package
on one GPU, and `verdicts` collects the results.
"""
