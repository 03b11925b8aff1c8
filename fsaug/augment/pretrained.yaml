# `fsaug augment --pretrained RUN`. The command sets the parameter `file` of both stages.
extends: augment
name: augment

stages:
  classifier:
    run: fsaug.stages.scarce.pretrained:classifier
    params: null
    select: null
    stop: null

  reference: null

  gan:
    run: fsaug.stages.scarce.pretrained:gan
    needs: [split]
    params: null
    select: null
    stop: null
