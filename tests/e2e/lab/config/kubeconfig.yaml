apiVersion: v1
kind: Config
current-context: lab
contexts:
  - name: lab
    context: {cluster: lab, user: $IDENTITY}
clusters:
  - name: lab
    cluster: {server: "$SERVER", certificate-authority: $LAB_DIR/pki/ca.crt}
users:
  - name: $IDENTITY
    user:
      client-certificate: $LAB_DIR/pki/$IDENTITY.crt
      client-key: $LAB_DIR/pki/$IDENTITY.key
