"""The runtime of an exported file.

Each top-level definition here is copied, as text, into the files that use it. So they use
only the standard library, torch's public API and each other, and no two share a name.
"""
