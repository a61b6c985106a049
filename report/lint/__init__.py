"""`sitegraph lint`: reads source files, walks their models, applies the rules and formats the findings."""
