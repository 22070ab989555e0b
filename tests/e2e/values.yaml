# Chart values for the clusters that the tests start, where the image is loaded and never pulled.
image:
  repository: hostlane.test/hostlane
  tag: dev
  pullPolicy: Never
