"""One file for each library, under that library's name.

`install` puts this folder on ``sys.path``. That list is all that a spawned process inherits, so
this is how a data loader's workers come to import our libraries too.
"""
