"""The page, in a browser. It is a package, so that its tests share one browser and close it when they end."""
