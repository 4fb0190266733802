from tilewise.targets.section import did_you_mean as did_you_mean
