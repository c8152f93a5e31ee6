"""Number formats and scale layouts, and for each back end the steps of a cast and of a decode.

A cast produces values, finds each block's scale and encodes. Only the first step differs between a plain cast and one
that is fused with other work, so a kernel brings its own *producer* and leaves the rest to its back end's `casting`.
A contract gets its `Target` from `layout` and its `Recipe` from `recipes`, and its launcher hands both to `launching`.
"""
