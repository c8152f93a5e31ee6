"""The steps of a cast and of a decode on Ascend 950."""
