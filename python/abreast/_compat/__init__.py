"""Every private name of torch or CPython that abreast uses, and every patch that it installs.

`patched` lists the patches. Private names are looked up on import, within `checks.relied_on`, so a
version that lacks one fails at once and says so. `checks`, `cpython`, `imports`, `patched` and
`patches` import no torch.
"""
