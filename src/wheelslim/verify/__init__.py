"""The verifier, which reads every output back and checks it before it is published.

It is given the input, the output and the user's options, but never the writer's plan. It has its
own file readers and its own rules, so that a bug in the writer cannot hide itself.

Start with `verifier`, which has the entry points. `wheels` and `installed` check a wheel and a
folder, and both hand their libraries to `libraries`. `installs` checks a host wheel together with
its add-ons. `read/` holds the readers, `same/` compares input with output, and `judges/` tries the
output as its real consumers would.
"""
