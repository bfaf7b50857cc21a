"""List generation: conversion of the members' rankings to lists that satisfy the rules."""
