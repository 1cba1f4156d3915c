"""Holds the basic types that all of `decode` shares: requests, sampling parameters, draft trees and statistics.

It also has the helpers for devices, host memory, input staging and detokenisation.
"""
