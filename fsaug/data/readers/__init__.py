"""One reader module per input format.

A reader of files has two functions, which both take all files of the source:

    select_files(files)   returns those that it would read; none if the source has another format
    decode_files(files)   returns a `DecodedSource`
"""
