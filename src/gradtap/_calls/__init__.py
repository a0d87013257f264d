"""The tracker of calls that trace, hook and watch share: names, selectors, entries and source lines."""
