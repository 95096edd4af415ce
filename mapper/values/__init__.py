"""Conversion between Python and Arrow that never changes a value silently.

    Arrow --decode--> Python --fn--> Python --encode--> Arrow + facts
                                        Arrow --survey--> facts
    facts --merge--> facts --resolve--> type;   Arrow + type --conform--> Arrow

Facts merge in any order, so the type of a column does not depend on how its rows were cut up.
"""
