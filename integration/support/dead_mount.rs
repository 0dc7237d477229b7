//! A mount whose server never answers, like that of an NFS server which is down.

use super::{Background, CommandExt, ROOT, Sandbox};

impl Sandbox {
    /// Mounts it on the new directory `dead`. Any access hangs until the result is finished.
    pub fn dead_mount(&self) -> Background {
        let script = "mkdir dead && mknod fuse c 10 229 && exec 7<>fuse &&
            mount -in -t fuse -o fd=7,rootmode=40000,user_id=0,group_id=0,allow_other dead dead &&
            echo mounted && exec cat";
        let mut server = self.shell(ROOT, script).start();
        assert_eq!(server.line(), "mounted");
        server
    }
}
